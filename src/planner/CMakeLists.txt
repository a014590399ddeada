# The planner is part of collectives::pipeline.
target_sources(collectives_pipeline PRIVATE
  cost_file.cc exact_search.cc export.cc frontiers.cc layer_costs.cc layer_table.cc local_search.cc partition.cc
  planner.cc simulator.cc split_space.cc timeline.cc wording.cc)

add_subdirectory(analyze)
