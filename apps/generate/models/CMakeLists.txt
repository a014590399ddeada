add_subdirectory(files)

collectives_add_layer(collectives_models
  answer_stream.cc batch_relay.cc batcher.cc chat_template.cc generator.cc leader.cc linear.cc llama_files.cc
  llama_layers.cc llama_stage.cc logits_processor.cc memory_use.cc model_copy.cc model_transfer.cc output_layer.cc
  profile.cc sampler.cc split.cc tensor_share.cc together.cc workspace.cc)
set_target_properties(collectives_models PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(collectives_models
  PUBLIC collectives::compute collectives::pipeline collectives_jinja collectives_model_files)
