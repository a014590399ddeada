collectives_add_layer(collectives_pipeline arrivals.cc batch_steps.cc chunk.cc layer.cc layout.cc links.cc meter.cc
                      order.cc output_sample.cc packet.cc pipeline.cc plan.cc plan_file.cc runner.cc schedule.cc
                      streams.cc)
add_library(collectives::pipeline ALIAS collectives_pipeline)
target_link_libraries(collectives_pipeline PUBLIC collectives PRIVATE nlohmann_json::nlohmann_json)
