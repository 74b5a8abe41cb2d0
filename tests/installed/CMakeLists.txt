if(TARGET moe_backend_cpu)
  add_test(NAME installed COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh
    ${PROJECT_BINARY_DIR} ${CMAKE_INSTALL_LIBDIR})
  set_tests_properties(installed PROPERTIES LABELS slow)
endif()
