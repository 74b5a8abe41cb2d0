/* Opens the transports that are plugins. */
#include "link.h"

#include <string.h>

static moe_status load(const char *name, moe_transport *transport,
                       const moe_transport_plugin **found) {
    EXPECT(name && transport, "%s is null", name ? "transport" : "name");
    *transport = (moe_transport){0};
    plugin file;
    TRY(plugin_load("transport", name, &file));
    *found = ((const moe_transport_plugin *(*)(void))file.entry)();
    if (!*found || (*found)->size < sizeof **found || !(*found)->open)
        return fail(MOE_UNAVAILABLE, "%s gives no complete moe_transport_plugin", file.path);
    return MOE_OK;
}

moe_status moe_transport_open(const char *name, const void *communicator,
                              moe_transport *transport) {
    const moe_transport_plugin *found = NULL;
    TRY(load(name, transport, &found));
    return found->open(communicator, transport, thread_error());
}

static moe_status check_fit(const char *name, const moe_transport_plugin *found,
                            const moe_device *device) {
    EXPECT(found->connect, "the %s transport makes no communicators", name);
    EXPECT(device, "device is null");
    EXPECT(!found->backend || strcmp(found->backend, device->name) == 0,
           "the %s transport needs the %s backend, but the device is %s", name, found->backend,
           device->name);
    return MOE_OK;
}

/* Connecting waits for every rank, so none starts until all are able to. */
static moe_status connect_over(rank_link *link, const char *name, const moe_device *device,
                               moe_transport *transport) {
    const moe_transport_plugin *found = NULL;
    moe_status status = load(name, transport, &found);
    if (status == MOE_OK)
        status = check_fit(name, found, device);
    if (status != MOE_OK)
        return link_agree(link, status, NULL, NULL, NULL);
    TRY(link_agree(link, MOE_OK, NULL, NULL, NULL));
    return found->connect(&link->transport, moe_describe(device).ordinal, transport,
                          thread_error());
}

moe_status moe_transport_connect(const char *name, const moe_transport *over,
                                 const moe_device *device, moe_transport *transport) {
    rank_link link;
    moe_status status = link_open(&link, over, NULL);
    if (status == MOE_OK)
        status = connect_over(&link, name, device, transport);
    link_close(&link);
    return status;
}

void moe_transport_close(moe_transport *transport) {
    if (!transport)
        return;
    if (transport->close)
        transport->close(transport->state);
    *transport = (moe_transport){0};
}
