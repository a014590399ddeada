collectives_add_layer(collectives_call completion.cc op.cc recorder.cc tracer.cc validate.cc)
target_link_libraries(collectives_call PUBLIC collectives_base)
