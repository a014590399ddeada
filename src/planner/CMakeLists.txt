# The planner is part of collectives::pipeline.
target_sources(collectives_pipeline PRIVATE cost_file.cc layer_costs.cc)

add_subdirectory(analyze)
