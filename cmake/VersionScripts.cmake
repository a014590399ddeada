# A script for `cmake -P` that writes <folder>/<component>.map for each of `components`, from the symbols of its
# `objects_<component>`. The linker hides whatever is not listed: the standard library's templates, Gloo's and
# Boost's inline code, and all of collectives::detail and collectives::test.
#
# The version `node` gets the C functions, and what is in namespace collectives and mentions no internal type.
cmake_minimum_required(VERSION 3.25)

# Takes the names from the lines of `listing` whose class matches that pattern.
function(select_symbols out class)
  set(names "${listing}")
  list(FILTER names INCLUDE REGEX "^[^|]*\\|[^|]*\\| *${class} *\\|")
  list(TRANSFORM names REPLACE " *\\|.*" "")
  list(REMOVE_DUPLICATES names)
  set(${out} "${names}" PARENT_SCOPE)
endfunction()

foreach(component IN LISTS components)
  execute_process(COMMAND "${nm}" --extern-only --format=sysv ${objects_${component}}
                  OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "\n(_Z(T[VIS]|GV)?Z?N[KRO]*11collectives|collectives_[^\n]*FUNC)[^\n]*" listing "${listing}")
  list(TRANSFORM listing STRIP)

  select_symbols(public "[TDRB]")
  # With one type_info for a public class, catch and dynamic_cast need not compare names.
  select_symbols(types "V")
  list(FILTER types INCLUDE REGEX "^_ZT")
  list(APPEND public ${types})
  list(FILTER public EXCLUDE REGEX "(11collectives|NS[0-9A-Z]*_)(6detail|4test)")

  list(JOIN public ";\n    " public)
  file(WRITE "${folder}/${component}.map" "${node} {\n  global:\n    ${public};\n  local: *;\n};\n")
endforeach()
