# The target cannot be called `collectives`: that is the library.
collectives_add_program(collectives_cli doctor.cc machine_report.cc main.cc run.cc)
set_target_properties(collectives_cli PROPERTIES OUTPUT_NAME collectives)
target_link_libraries(collectives_cli PRIVATE collectives::collectives CLI11::CLI11
  $<TARGET_NAME_IF_EXISTS:collectives_gloo_headers>)
target_compile_definitions(collectives_cli PRIVATE COLLECTIVES_HAS_GLOO=$<TARGET_EXISTS:collectives_gloo_headers>)
if(COLLECTIVES_BUILD_TOOLS)
  target_sources(collectives_cli PRIVATE analyze.cc generate.cc plan.cc plan_output.cc)
  target_link_libraries(collectives_cli PRIVATE Boost::headers nlohmann_json::nlohmann_json)
else()
  target_sources(collectives_cli PRIVATE absent.cc)
  target_include_directories(collectives_cli PRIVATE "${PROJECT_SOURCE_DIR}/apps/generate")
endif()
set_property(SOURCE machine_report.cc PROPERTY COMPILE_DEFINITIONS
  OTHER_LIBRARIES="Highway ${hwy_VERSION}, Boost ${Boost_VERSION}, fmt ${fmt_VERSION}")
