set(BITSIFT_TEST_PYTHON ${PROJECT_SOURCE_DIR}/.venv/bin/python CACHE FILEPATH
    "A Python that has the packages of requirements/test.txt")

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
foreach(module IN LISTS modules)
  string(REGEX REPLACE "^(.*/)?test_(.*)\\.py$" "e2e.\\2" name ${module})
  add_test(NAME ${name}
           COMMAND ${BITSIFT_TEST_PYTHON} -m pytest --quiet -p no:cacheprovider ${module}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  # Each server takes every core, and the first test may have to download the model.
  set_tests_properties(${name} PROPERTIES
    LABELS e2e RUN_SERIAL ON TIMEOUT 900 ENVIRONMENT BITSIFT_PROGRAM=$<TARGET_FILE:bitsift>)
endforeach()

# They need ptxsim, as the tests of counts do.
set_tests_properties(e2e.device_faults e2e.gpu_check_simulated e2e.gpu_speculation PROPERTIES
  LABELS counts SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in ")

if(BITSIFT_HAS_CUDA)
  add_library(gpu_faults MODULE gpu/gpu_faults.cc)
  target_link_libraries(gpu_faults PRIVATE bitsift_cuda ${CMAKE_DL_LIBS})
endif()
