# Check is linked statically, so that a test program can be copied to a machine with a GPU.
find_package(Threads REQUIRED)
find_library(CHECK_LIBRARY NAMES libcheck_pic.a libcheck.a)
find_library(SUBUNIT_LIBRARY libsubunit.a)
if(NOT CHECK_LIBRARY OR NOT SUBUNIT_LIBRARY)
  message(STATUS "libmoe: leaving out the tests, because Check was not found")
  return()
endif()
add_library(Check::static INTERFACE IMPORTED)
target_link_libraries(Check::static INTERFACE
  ${CHECK_LIBRARY} ${SUBUNIT_LIBRARY} Threads::Threads rt m)

set(MOE_STANDINS "amd;nvidia" CACHE STRING "The GPUs whose kernels are tested on the CPU")

# moe_add_backend_tests(<backend> <tags to leave out> [<test property> <value>]...) runs
# tests/backend on a backend, if that is built.
function(moe_add_backend_tests backend excluded)
  if(TARGET moe_backend_${backend})
    add_test(NAME backend.${backend} COMMAND moe_backend_tests)
    set(environment MOE_BACKEND=${backend} CK_EXCLUDE_TAGS=${excluded}
      MOE_PLUGIN_PATH=$<TARGET_FILE_DIR:moe_backend_${backend}>)
    # They are the longest, and so start first.
    set_tests_properties(backend.${backend} PROPERTIES ENVIRONMENT "${environment}" COST 1 ${ARGN})
  endif()
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list IN LISTS folders)
  cmake_path(GET list PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
