bitsift_test(cli SOURCES progress_display_test.cc LIBRARIES bitsift_cli)
