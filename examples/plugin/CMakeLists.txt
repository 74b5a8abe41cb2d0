# A backend built outside libmoe's tree, against its installed headers:
#     cmake -S . -B build -DCMAKE_PREFIX_PATH=<where libmoe is installed> && cmake --build build
#     MOE_PLUGIN_PATH=$PWD/build MOE_BACKEND=example moe check "gather T=100 H=72"
cmake_minimum_required(VERSION 3.22)
project(moe_backend_example LANGUAGES C)
find_package(moe REQUIRED)

add_library(moe_backend_example MODULE device.c gather.c)
# A plugin takes libmoe's headers, and does not link it.
target_include_directories(moe_backend_example PRIVATE
  $<TARGET_PROPERTY:moe::moe,INTERFACE_INCLUDE_DIRECTORIES>)
set_target_properties(moe_backend_example PROPERTIES PREFIX "" C_VISIBILITY_PRESET hidden)
