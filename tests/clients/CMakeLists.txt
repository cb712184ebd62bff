bitsift_test(clients SOURCES clients_test.cc loadtest_test.cc
             LIBRARIES bitsift_client_commands bitsift_system absl::synchronization)
