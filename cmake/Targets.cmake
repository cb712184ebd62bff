# bitsift_unite(TARGET)
#
# Compiles the target's C++ files as one unit. Most of the time to compile or lint a file goes on
# library headers and their templates, which a unit pays for once. The files must not give two
# things one name, even in unnamed namespaces.
function(bitsift_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${BITSIFT_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  # GCC takes an included file for a header, whose unnamed namespace would be a mistake.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endfunction()

# bitsift_library(NAME [APART] [SOURCES file...] [PUBLIC target...] [PRIVATE target...])
#
# Adds the static library bitsift_NAME, by default from every .cc file under the current folder. Its
# headers are included by their path from the root. With APART, each file is compiled by itself.
function(bitsift_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg APART "" "SOURCES;PUBLIC;PRIVATE")
  if(NOT arg_SOURCES)
    file(GLOB_RECURSE arg_SOURCES CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
  endif()
  add_library(bitsift_${name} STATIC ${arg_SOURCES})
  target_include_directories(bitsift_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_link_libraries(bitsift_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  if(NOT arg_APART)
    bitsift_unite(bitsift_${name})
    if(BITSIFT_PRECOMPILE)
      target_precompile_headers(bitsift_${name} REUSE_FROM bitsift_precompiled)
    endif()
  endif()
endfunction()

# bitsift_headers(NAME header...)
#
# Adds the target bitsift_NAME, for headers that libraries use without linking the rest of their
# folder. Installed libraries link it as $<BUILD_INTERFACE:bitsift_NAME>.
function(bitsift_headers name)
  add_library(bitsift_${name} INTERFACE ${ARGN})
  target_include_directories(bitsift_${name} INTERFACE ${PROJECT_SOURCE_DIR})
endfunction()

# bitsift_test(NAME SOURCES file... LIBRARIES target... [LABELS label...])
#
# Adds the GoogleTest program NAME_test, and each of its cases as a CTest test.
function(bitsift_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;LABELS")
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${arg_LIBRARIES} bitsift_testing GTest::gmock_main)
  bitsift_unite(${name}_test)
  # Optimizing GoogleTest's macros doubles the build time and buys nothing.
  target_compile_options(${name}_test PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O0>")
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                       TEST_FILTER -*DISABLED_*
                       PROPERTIES TIMEOUT 600 LABELS "${arg_LABELS}")
endfunction()

# bitsift_list_targets()
#
# Writes targets.tsv for scripts/check_layout.py, with a line for each target: its name, folder,
# sources, links, and the links that its users inherit. CMake's file API does not tell PUBLIC links
# from PRIVATE ones.
function(bitsift_list_targets)
  set(lines "")
  set(folders ${PROJECT_SOURCE_DIR})
  while(folders)
    list(POP_FRONT folders folder)
    get_property(subfolders DIRECTORY ${folder} PROPERTY SUBDIRECTORIES)
    list(APPEND folders ${subfolders})
    get_property(targets DIRECTORY ${folder} PROPERTY BUILDSYSTEM_TARGETS)
    foreach(target IN LISTS targets)
      # A target that compiles the files of another again is hidden from all the linters.
      get_property(linted TARGET ${target} PROPERTY EXPORT_COMPILE_COMMANDS)
      if(linted STREQUAL OFF)
        continue()
      endif()
      string(APPEND lines ${target})
      foreach(property IN ITEMS SOURCE_DIR SOURCES LINK_LIBRARIES INTERFACE_LINK_LIBRARIES)
        get_property(value TARGET ${target} PROPERTY ${property})
        string(APPEND lines "\t${value}")
      endforeach()
      string(APPEND lines "\n")
    endforeach()
  endwhile()
  file(WRITE ${PROJECT_BINARY_DIR}/targets.tsv "${lines}")
endfunction()
