# What pip's wheel holds besides the Python files: the module, the program, and the libraries that they link to.

set_target_properties(collectives_torch PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
set_target_properties(collectives_cli PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS collectives_torch LIBRARY DESTINATION collectives COMPONENT python)
install(TARGETS collectives_cli RUNTIME DESTINATION collectives/bin COMPONENT python)
install(FILES "${package}/torch-version.txt" DESTINATION collectives COMPONENT python)

# A file of each project whose headers put code into ours. Its package has the licence.
set(headers "${Boost_DIR}/BoostConfig.cmake" "${CLI11_DIR}/CLI11Config.cmake" "${nlohmann_json_DIR}/nlohmann_jsonConfig.cmake")
if(TARGET collectives_gloo_headers)
  list(APPEND headers "${Gloo_DIR}/GlooConfig.cmake")
endif()
if(TARGET collectives_fabric_headers)
  list(APPEND headers "${COLLECTIVES_FABRIC_INCLUDE_DIR}/rdma/fabric.h")
endif()

install(CODE "
  set(headers \"${headers}\")
  execute_process(COMMAND_ERROR_IS_FATAL ANY
    COMMAND \"${Python_EXECUTABLE}\" \"${CMAKE_CURRENT_SOURCE_DIR}/bundle.py\"
      --patchelf \"${COLLECTIVES_PATCHELF}\"
      --binary \"$<TARGET_FILE:collectives_torch>\"
               \"\${CMAKE_INSTALL_PREFIX}/collectives/$<TARGET_FILE_NAME:collectives_torch>\"
      --binary \"$<TARGET_FILE:collectives_cli>\" \"\${CMAKE_INSTALL_PREFIX}/collectives/bin/collectives\"
      --libraries \"\${CMAKE_INSTALL_PREFIX}/collectives/lib\"
      --licenses \"\${CMAKE_INSTALL_PREFIX}/collectives/licenses\"
      --headers \${headers})
  " COMPONENT python)
