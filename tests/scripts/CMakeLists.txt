foreach(name IN ITEMS layout run)
  add_test(NAME scripts.${name}
           COMMAND ${BITSIFT_TEST_PYTHON} -m pytest --quiet -p no:cacheprovider test_${name}.py
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
endforeach()
