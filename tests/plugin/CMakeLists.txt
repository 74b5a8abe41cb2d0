if(TARGET moe_backend_cpu AND TARGET moe_command)
  add_test(NAME example.plugin COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${PROJECT_BINARY_DIR})
  set_tests_properties(example.plugin PROPERTIES LABELS slow)
endif()
