bitsift_test(clients SOURCES clients_test.cc loadtest_test.cc replay_test.cc
             LIBRARIES bitsift_chunks bitsift_client_commands bitsift_proto bitsift_system
                       absl::synchronization)
