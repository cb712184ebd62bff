find_package(Eigen3 3.4 REQUIRED NO_MODULE)

bitsift_library(quantize PUBLIC bitsift_checkpoint bitsift_eval bitsift_records Eigen3::Eigen)
target_compile_definitions(bitsift_quantize PRIVATE BITSIFT_VERSION="${PROJECT_VERSION}")
