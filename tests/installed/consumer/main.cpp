// The C API from C++: relu(2) * 3.
#include <moe/moe.h>

#include <cstdio>

int main() {
    float h[] = {2, 3};
    float a = 0;
    moe_act_args args = {};
    args.activation.function = MOE_RELU;
    args.h = moe_matrix(moe_pointer(h), MOE_F32, 1, 2);
    args.a = moe_matrix(moe_pointer(&a), MOE_F32, 1, 1);

    moe_device *device = nullptr;
    if (moe_open("cpu", nullptr, &device) || moe_act(device, &args, nullptr))
        std::fprintf(stderr, "%s\n", moe_last_error());
    moe_close(device);
    return a == 6 ? 0 : 1;
}
