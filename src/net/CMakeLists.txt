collectives_add_layer(collectives_net address.cc connection.cc event_loop.cc socket.cc tls.cc)
target_link_libraries(collectives_net PUBLIC collectives_base PRIVATE Boost::headers OpenSSL::SSL OpenSSL::Crypto)
