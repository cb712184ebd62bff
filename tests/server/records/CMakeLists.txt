bitsift_test(records SOURCES records_test.cc LIBRARIES bitsift_records)
