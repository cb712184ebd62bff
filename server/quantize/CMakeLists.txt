find_package(Eigen3 3.4 REQUIRED NO_MODULE)

bitsift_library(quantize
  SOURCES calibration.cc evaluate.cc recipe.cc report.cc report_page.cc windows.cc
  PUBLIC bitsift_backend bitsift_records bitsift_text)

bitsift_library(fitting
  SOURCES algebra.cc budget.cc expert_fitting.cc fitting.cc head_check.cc host_model.cc
          layer_fitting.cc module_fitting.cc moments.cc rescaling.cc rotation.cc rounding.cc
          survey.cc workbench.cc
  PUBLIC bitsift_model bitsift_quantize Eigen3::Eigen)

bitsift_library(quantizer
  SOURCES compressed_tensors.cc layer_by_layer.cc output_config.cc plan.cc quantizer.cc shard.cc
          work_folder.cc
  PUBLIC bitsift_quantize
  PRIVATE bitsift_checkpoint bitsift_fitting)
# Nothing here is hot, and optimizing the JSON library doubles the time to compile it.
target_compile_options(bitsift_quantizer PRIVATE -Og)
target_compile_definitions(bitsift_quantizer PRIVATE BITSIFT_VERSION="${PROJECT_VERSION}")
