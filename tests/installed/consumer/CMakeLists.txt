# A user's project, which sees nothing but an install.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES C CXX)
find_package(moe 0.1 REQUIRED)

add_executable(from_c ../../../examples/layer.c)
add_executable(from_cpp main.cpp)
target_link_libraries(from_c PRIVATE moe::moe)
target_link_libraries(from_cpp PRIVATE moe::moe)
