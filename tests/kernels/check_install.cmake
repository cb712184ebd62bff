# cmake -DBUILD=folder -DEXAMPLE=folder -P check_install.cmake
#
# Installs the kernel library, and builds and runs the example against that alone.
set(work ${BUILD}/install-check)
file(REMOVE_RECURSE ${work})
function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${work}/prefix --component kernels)
run(${CMAKE_COMMAND} -G Ninja -S ${EXAMPLE} -B ${work}/build -DCMAKE_PREFIX_PATH=${work}/prefix)
run(${CMAKE_COMMAND} --build ${work}/build)
run(${work}/build/dequantize)
