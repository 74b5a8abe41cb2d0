# jansson is linked statically, so that the command runs where it is not installed.
find_path(JANSSON_INCLUDE_DIR jansson.h)
find_library(JANSSON_LIBRARY NAMES libjansson.a jansson)
if(NOT JANSSON_INCLUDE_DIR OR NOT JANSSON_LIBRARY)
  message(STATUS "libmoe: leaving out the moe command: jansson was not found (libjansson-dev)")
  return()
endif()
find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS C)

add_library(moe_harness STATIC
  harness/bench.c harness/call.c harness/case.c harness/case_file.c harness/case_judge.c
  harness/case_run.c harness/check.c harness/families.c harness/host.c harness/inputs.c
  harness/judge.c harness/loads.c harness/near_ties.c harness/record.c harness/resident.c
  harness/routing.c harness/safetensors.c harness/safetensors_index.c
  harness/sample.c harness/support.c harness/table.c
  harness/target.c harness/tensor_set.c harness/timing.c)
target_include_directories(moe_harness PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} ${JANSSON_INCLUDE_DIR})
target_link_libraries(moe_harness PUBLIC moe ${JANSSON_LIBRARY} Threads::Threads m)
if(OpenMP_C_FOUND)
  target_link_libraries(moe_harness PUBLIC OpenMP::OpenMP_C)
else()
  target_compile_options(moe_harness PRIVATE -Wno-unknown-pragmas)
endif()

add_executable(moe_command
  moe/bench.c moe/check.c moe/command.c moe/devices.c moe/main.c moe/models.c moe/run.c
  moe/team.c moe/team_bench.c moe/team_run.c)
target_link_libraries(moe_command PRIVATE moe_harness)
file(RELATIVE_PATH lib_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(moe_command PROPERTIES
  OUTPUT_NAME moe INSTALL_RPATH "$ORIGIN/${lib_from_bin}")
install(TARGETS moe_command RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR})
