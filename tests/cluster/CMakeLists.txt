if(NOT TARGET moe_command OR NOT TARGET moe_backend_cpu)
  return()
endif()

add_executable(moe_cluster_tests faults.c layers.c main.c placement.c problem.c threads.c)
target_link_libraries(moe_cluster_tests PRIVATE moe_harness Check::static)
add_dependencies(moe_cluster_tests moe_backend_cpu)
add_test(NAME cluster COMMAND moe_cluster_tests)

# The launcher's options are those of Open MPI.
find_program(OMPI_INFO ompi_info)
if(NOT TARGET moe_transport_mpi OR NOT OMPI_INFO)
  return()
endif()
find_package(MPI REQUIRED COMPONENTS C)
find_package(Threads REQUIRED)

# The mpi transport again, cutting its messages at 100 bytes in place of 1 GiB.
moe_add_plugin(moe_transport_short_parts NO_INSTALL ${PROJECT_SOURCE_DIR}/transports/mpi.c)
target_compile_definitions(moe_transport_short_parts PRIVATE PART_BYTES=100)
target_link_libraries(moe_transport_short_parts PRIVATE MPI::MPI_C)
set_target_properties(moe_transport_short_parts PROPERTIES
  OUTPUT_NAME moe_transport_mpi LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

set(launch ${CMAKE_CURRENT_SOURCE_DIR}/launch)
add_test(NAME cluster.mpi COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/mpi.sh $<TARGET_FILE:moe_command>
  $<IF:$<TARGET_EXISTS:moe_backend_opencl>,opencl,cpu> ${CMAKE_CURRENT_BINARY_DIR}
  ${PROJECT_SOURCE_DIR}/../shared/cases)

add_executable(moe_cluster_mpi mpi_transport.c)
target_link_libraries(moe_cluster_mpi PRIVATE moe::moe MPI::MPI_C Threads::Threads Check::static)
add_dependencies(moe_cluster_mpi moe_transport_mpi)
foreach(suite failures lifetime threads)
  add_test(NAME cluster.mpi.${suite} COMMAND ${launch} cpu,cpu $<TARGET_FILE:moe_cluster_mpi>)
  set_tests_properties(cluster.mpi.${suite} PROPERTIES ENVIRONMENT CK_RUN_CASE=${suite} TIMEOUT 120)
endforeach()

add_test(NAME cluster.installed COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/installed.sh
  ${PROJECT_BINARY_DIR} ${CMAKE_INSTALL_LIBDIR})
set_tests_properties(cluster.installed PROPERTIES SKIP_RETURN_CODE 77)

add_executable(moe_example_cluster ${PROJECT_SOURCE_DIR}/examples/cluster.c)
target_link_libraries(moe_example_cluster PRIVATE moe::moe MPI::MPI_C)
add_test(NAME example.cluster COMMAND ${launch} cpu,cpu,cpu $<TARGET_FILE:moe_example_cluster>)
set_tests_properties(example.cluster PROPERTIES PASS_REGULAR_EXPRESSION "rank 1 on cpu: 25\n")

if(TARGET moe_transport_nccl)
  find_package(CUDAToolkit REQUIRED)
  add_executable(moe_cluster_nccl nccl.c)
  target_include_directories(moe_cluster_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(moe_cluster_nccl PRIVATE moe::moe ${NCCL_LIBRARY} CUDA::toolkit Check::static)
  add_test(NAME cluster.nccl COMMAND moe_cluster_nccl)
  set_tests_properties(cluster.nccl PROPERTIES SKIP_RETURN_CODE 77
    ENVIRONMENT "NCCL_SOCKET_IFNAME=lo;NCCL_IB_DISABLE=1")

  add_executable(moe_cluster_nccl_contexts nccl_contexts.c ${PROJECT_SOURCE_DIR}/transports/nccl.c)
  target_include_directories(moe_cluster_nccl_contexts SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_compile_options(moe_cluster_nccl_contexts PRIVATE -Wno-unused-parameter)
  target_link_libraries(moe_cluster_nccl_contexts PRIVATE
    moe::moe ${NCCL_LIBRARY} CUDA::toolkit Check::static)
  add_test(NAME cluster.nccl_contexts COMMAND moe_cluster_nccl_contexts)

  add_test(NAME cluster.nccl_needs_cuda
    COMMAND ${launch} cpu,cpu $<TARGET_FILE:moe_command> bench --transport nccl)
  set_tests_properties(cluster.nccl_needs_cuda PROPERTIES
    PASS_REGULAR_EXPRESSION "rank 0: the nccl transport needs the cuda backend, but the device is cpu")
endif()
