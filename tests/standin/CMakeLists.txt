# The portable GPU kernels as the hip backend has them, checked on the CPU.
if(amd IN_LIST MOE_STANDINS)
  include(standin.cmake)
  moe_add_standin(standin plugin.c amd.c ${MOE_PORTABLE_KERNELS})
  moe_add_backend_tests(standin "huge long opens")
  moe_add_check(standin standin --small)
endif()

add_executable(moe_shortcut_tests shortcuts.c)
target_link_libraries(moe_shortcut_tests PRIVATE moe_test_support)
foreach(backend standin nvidia cuda hip)
  if(TARGET moe_backend_${backend})
    add_test(NAME shortcuts.${backend} COMMAND moe_shortcut_tests)
    set_tests_properties(shortcuts.${backend} PROPERTIES
      ENVIRONMENT MOE_BACKEND=${backend} SKIP_RETURN_CODE 77)
  endif()
endforeach()
