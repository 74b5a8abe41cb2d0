# moe_add_plugin(<target> [NO_INSTALL] <source>...) builds lib/moe/<target>.so, where core looks for
# plugins. It sees the public headers, and exports its entry point alone.
function(moe_add_plugin target)
  cmake_parse_arguments(PARSE_ARGV 1 plugin NO_INSTALL "" "")
  add_library(${target} MODULE ${plugin_UNPARSED_ARGUMENTS})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_options(${target} PRIVATE
    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/plugin.map")
  set_target_properties(${target} PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/moe)
  if(NOT plugin_NO_INSTALL)
    install(TARGETS ${target} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/moe COMPONENT runtime)
  endif()
endfunction()
