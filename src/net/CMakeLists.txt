collectives_add_layer(collectives_net address.cc connection.cc connector.cc event_loop.cc socket.cc tcp_health.cc tls.cc)
target_link_libraries(collectives_net PUBLIC collectives_base PRIVATE Boost::headers OpenSSL::SSL OpenSSL::Crypto)
# It needs the kernel's tcp_info, which clashes with the C library's shorter one.
set_source_files_properties(tcp_health.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
