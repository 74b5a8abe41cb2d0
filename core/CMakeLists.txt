add_library(moe SHARED
  device.c dispatch.c error.c open.c operands.c plugin.c rules.c signatures.c
  recipes/experts.c recipes/experts_grad.c recipes/layer.c recipes/matmul_act.c recipes/router.c
  parallel/arguments.c parallel/backward.c parallel/cluster.c parallel/destinations.c
  parallel/forward.c parallel/link.c parallel/pipeline.c parallel/placement.c parallel/pool.c
  parallel/ragged.c parallel/transport.c)
add_library(moe::moe ALIAS moe)
target_include_directories(moe PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_definitions(moe PRIVATE MOE_VERSION="${PROJECT_VERSION}")
target_link_libraries(moe PRIVATE ${CMAKE_DL_LIBS})
# A wheel cannot hold links, so it gets the library under one name.
if(NOT SKBUILD)
  set_target_properties(moe PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
endif()

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moe)
install(TARGETS moe EXPORT moe LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT runtime)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/moe TYPE INCLUDE)
install(EXPORT moe NAMESPACE moe:: FILE moe-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(moe-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/moe-config-version.cmake DESTINATION ${package_dir})

# Paths in moe.pc start from the file itself, so that an install can move.
file(RELATIVE_PATH include_from_pc
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(moe.pc.in moe.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/moe.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
