bitsift_library(reference PUBLIC bitsift_backend)
# A specialization of Run may not follow the use of it in one unit.
set_source_files_properties(reference_backend.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
