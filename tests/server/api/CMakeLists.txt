bitsift_test(api SOURCES api_test.cc browser_guard_test.cc call_test.cc chat_request_test.cc
                         http_server_test.cc keys_test.cc request_fields_test.cc serving_test.cc
                         settings_test.cc
             LIBRARIES bitsift_api bitsift_client)
