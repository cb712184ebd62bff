# cmake -DOBJDUMP=objdump -DLIBRARY=file -P check_prefetches.cmake
#
# Fails if the compiler has dropped the prefetches of the integer or the float GEMM. No result
# would change, but decoding would be far slower.
execute_process(COMMAND ${OBJDUMP} --disassemble ${LIBRARY}
                COMMAND grep --only-matching --extended-regexp
                        "^[a-z_]+[.]cc[.]o:|prefetcht1|pldl2keep"
                OUTPUT_VARIABLE found COMMAND_ERROR_IS_FATAL ANY)
# Some libraries have no float GEMM of their own.
string(REGEX MATCH float_gemm floats "${found}")
foreach(kernels integer_gemm ${floats})
  if(NOT found MATCHES "${kernels}.cc.o:\n(prefetcht1|pldl2keep)")
    message(FATAL_ERROR "${kernels} in ${LIBRARY} prefetches nothing")
  endif()
endforeach()
