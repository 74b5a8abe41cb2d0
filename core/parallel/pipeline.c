/* Overlaps the exchange with the experts. In step i, the caller's stream computes piece i while the
 * link's stream brings in the tokens of piece i+1 and takes home the results of piece i-1. */
#include "cluster.h"

/* Each chunk reads the weights and adds to their gradients once more. That is cheap beside its
 * products once it gives an expert this many rows. */
enum { CHUNK_ROWS_PER_EXPERT = 1024, MOST_CHOSEN_CHUNKS = 4 };

static int32_t at_distance(const call *run, int32_t distance) {
    return (run->cluster->link.transport.rank + distance + ranks_of(run)) % ranks_of(run);
}

/* Every rank comes to the same number. */
static int32_t count_chunks(const call *run, const share *received) {
    int64_t slots = 0;
    for (int32_t rank = 0; rank < ranks_of(run); rank++)
        slots += received[rank].all_slots;
    int64_t chunks = slots / run->args.experts / CHUNK_ROWS_PER_EXPERT;
    chunks = chunks < 1 ? 1 : chunks > MOST_CHOSEN_CHUNKS ? MOST_CHOSEN_CHUNKS : chunks;
    chunks = run->args.chunks ? run->args.chunks : chunks;
    return chunks < ranks_of(run) ? (int32_t)chunks : ranks_of(run) - 1;
}

/* The last chunk is the smallest, because nothing hides its way home. */
void cut_pieces(call *run) {
    moe_pass *pass = run->making;
    const share *received = pass->shares + ranks_of(run);
    const int32_t others = ranks_of(run) - 1;
    const int32_t chunks = count_chunks(run, received);
    pass->piece_count = chunks + 1;
    pass->pieces[0] =
        (piece){0, 1, pass->token_count, .slots = received[at_distance(run, 0)].slots};
    for (int32_t at = 1; at <= chunks; at++) {
        piece *chunk = &pass->pieces[at];
        *chunk = (piece){.nearest = chunk[-1].end, .end = 1 + (at * others + chunks - 1) / chunks};
        for (int32_t distance = chunk->nearest; distance < chunk->end; distance++) {
            chunk->tokens += received[at_distance(run, -distance)].tokens;
            chunk->slots += received[at_distance(run, -distance)].slots;
        }
    }
}

/* ---- Cargo ---- */

/* The tokens sent to the ranks below `end`. */
static int64_t trips_before(const call *run, int32_t end) {
    int64_t trips = 0;
    for (int32_t rank = 0; rank < end; rank++)
        trips += run->pass->shares[rank].tokens;
    return trips;
}

static cargo make_room(const call *run, moe_tensor own, moe_tensor home, moe_walk *away) {
    cargo made = {home, {own}};
    for (int at = 1; at < run->pass->piece_count; at++)
        made.away[at] = rows_like(away, own, run->pass->pieces[at].tokens);
    return made;
}

cargo pack(call *run, moe_tensor own, moe_walk *away) {
    const moe_maps *trips = &run->pass->trips;
    const int64_t rows = trips_before(run, ranks_of(run));
    const moe_tensor home = rows_like(&run->work, own, rows);
    if (moe_elements(&home) > 0)
        STEP(&run->work, gather, MOE_OP_GATHER, .src = own,
             .index = part_of(trips->token_of_row, 0, rows), .row_of_slot = trips->row_of_slot,
             .out = home);
    return make_room(run, own, home, away);
}

cargo expect_back(call *run, moe_tensor own, const cargo *spent) {
    const moe_tensor home = spent && moe_present(&own)
                                ? spent->home
                                : rows_like(&run->work, own, trips_before(run, ranks_of(run)));
    return make_room(run, own, home, &run->work);
}

/* A rank with no experts has written nothing to add to. */
static void unpack(call *run, const cargo *results) {
    const moe_tensor own = results->away[0];
    const moe_tensor add = has_experts(run) ? own : (moe_tensor){0};
    if (moe_present(&own) && (results->home.shape[0] > 0 || !has_experts(run)))
        STEP(&run->work, combine, MOE_OP_COMBINE, .src = results->home,
             .row_of_slot = run->pass->trips.row_of_slot, .add = add, .out = own);
}

/* ---- Steps ---- */

static parcel *add_parcel(parcel *next, int32_t peer, bool outgoing, moe_tensor rows) {
    const uint64_t bytes = (uint64_t)moe_elements(&rows) * moe_dtype_bytes(rows.dtype);
    if (bytes > 0)
        *next++ = (parcel){peer, outgoing, rows.mem, bytes};
    return next;
}

/* Lists what travels for one piece, in one direction. Piece 0 does not travel. */
static parcel *list_parcels(const call *run, parcel *next, const cargo *list, int at,
                            bool outward) {
    if (at < 1 || at >= run->pass->piece_count)
        return next;
    const piece *chunk = &run->pass->pieces[at];
    const share *sent = run->pass->shares;
    const share *received = sent + ranks_of(run);
    int64_t home_row = trips_before(run, at_distance(run, chunk->nearest));
    int64_t away_row = 0;
    for (int32_t distance = chunk->nearest; distance < chunk->end; distance++) {
        const int32_t host = at_distance(run, distance);
        const int32_t guest = at_distance(run, -distance);
        home_row = host == 0 ? 0 : home_row;
        for (const cargo *each = list; each < list + MAX_CARGO; each++) {
            next =
                add_parcel(next, host, outward, part_of(each->home, home_row, sent[host].tokens));
            next = add_parcel(next, guest, !outward,
                              part_of(each->away[at], away_row, received[guest].tokens));
        }
        home_row += sent[host].tokens;
        away_row += received[guest].tokens;
    }
    return next;
}

/* Own tokens are computed even if there are none, so that the gradients are written. */
static moe_status compute(call *run, const shipment *load, int at) {
    const uint64_t used = run->work.used;
    if (at < run->pass->piece_count && has_experts(run) && (!at || run->pass->pieces[at].tokens))
        load->compute(run, load, at);
    run->work.used = used;
    return run->work.status;
}

/* OpenCL may hold enqueued work back until there is an event for it. */
static moe_status start_work(moe_device *device, void *stream) {
    void *event = NULL;
    TRY(moe_event_record(device, stream, &event));
    moe_event_destroy(device, event);
    return MOE_OK;
}

static moe_status run_step(call *run, const shipment *load, int at) {
    rank_link *link = &run->cluster->link;
    parcel *parcels = run->cluster->parcels;
    parcel *end = list_parcels(run, parcels, load->outward, at + 1, true);
    end = list_parcels(run, end, load->homeward, at - 1, false);
    const int32_t count = (int32_t)(end - parcels);
    TRY(link_reserve(link, parcels, count));
    if (!run->work.launching || count == 0)
        return compute(run, load, at);

    for (const parcel *each = parcels; each < end; each++)
        run->cluster->traffic.bytes_sent += each->outgoing ? (int64_t)each->bytes : 0;
    /* A transport of device memory goes first, to get its share of the device. One of host memory
     * goes last, because it holds up the host. */
    TRY(follow(link->device, link->stream, run->exec.stream));
    if (link->transport.backend)
        TRY(link_move(link, parcels, count));
    TRY(compute(run, load, at));
    if (!link->transport.backend) {
        TRY(start_work(link->device, run->exec.stream));
        TRY(link_move(link, parcels, count));
    }
    return follow(link->device, run->exec.stream, link->stream);
}

static void count_traffic(const call *run) {
    moe_traffic *traffic = &run->cluster->traffic;
    for (int32_t distance = 1; distance < ranks_of(run); distance++) {
        const share *sent = &run->pass->shares[at_distance(run, distance)];
        const share *received = sent + ranks_of(run);
        traffic->tokens_sent += sent->tokens;
        traffic->slots_sent += sent->slots;
        traffic->tokens_received += received->tokens;
        traffic->slots_received += received->slots;
    }
}

void run_pipeline(call *run, const shipment *load) {
    for (int at = 0; at <= run->pass->piece_count && run->work.status == MOE_OK; at++)
        run->work.status = run_step(run, load, at);
    for (int i = 0; i < MAX_CARGO; i++)
        unpack(run, &load->homeward[i]);
    if (run->work.launching)
        count_traffic(run);
}
