# A script for `cmake -P` that writes <folder>/<component>.map for each of `components`, from the symbols of its
# `objects_<component>`. The linker hides whatever is not listed: the standard library's templates, Gloo's and
# Boost's inline code, and nearly all of collectives::detail.
#
# `public_node` gets what is in namespace collectives and mentions no internal type.
#
# `private_node` gets just the internals that another component uses. A copy of them in each library would split
# what must be one per process, such as the descriptors that a forked child closes and the thread-locals. Its name
# holds the full version, so the loader refuses to mix the libraries of two releases.
cmake_minimum_required(VERSION 3.25)

# Takes the names from the lines of `listing` whose class, type and section match those patterns.
function(select_symbols out class type section)
  set(names "${listing}")
  list(FILTER names INCLUDE REGEX "^[^|]*\\|[^|]*\\| *(${class}) *\\| *(${type})\\|[^|]*\\|[^|]*\\|(${section})")
  list(TRANSFORM names REPLACE " *\\|.*" "")
  list(REMOVE_DUPLICATES names)
  set(${out} "${names}" PARENT_SCOPE)
endfunction()

set(any "[^|]*")
foreach(component IN LISTS components)
  execute_process(COMMAND "${nm}" --extern-only --format=sysv ${objects_${component}}
                  OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "\n_Z(T[VIS]|GV)?Z?N[KRO]*11collectives[^\n]*" listing "${listing}")
  list(TRANSFORM listing STRIP)

  select_symbols(defined_${component} "[TDRB]" "${any}" "${any}")
  select_symbols(needed_${component} "U" "${any}" "${any}")
  # Inline variables that can change, of which every library that mentions one has a definition.
  select_symbols(state_${component} "[uVW]" "OBJECT|TLS" "\\.t?bss|\\.t?data\\.(rel\\.(local\\.)?)?_Z")
  # With one type_info for a public class, catch and dynamic_cast need not compare names.
  select_symbols(types "V" "${any}" "${any}")
  list(FILTER types INCLUDE REGEX "^_ZT")

  set(public_${component} ${defined_${component}} ${types})
  list(FILTER public_${component} EXCLUDE REGEX "(11collectives|NS[0-9A-Z]*_)6detail")
  list(REMOVE_ITEM needed_${component} "" ${defined_${component}})
endforeach()

foreach(component IN LISTS components)
  set(wanted "")
  foreach(other IN LISTS components)
    if(NOT other STREQUAL component)
      list(APPEND wanted ${needed_${other}} ${state_${other}})
    endif()
  endforeach()
  set(private "")
  foreach(name IN LISTS defined_${component} state_${component})
    if(name IN_LIST wanted AND NOT name IN_LIST public_${component})
      string(APPEND private "    ${name};\n")
    endif()
  endforeach()

  list(JOIN public_${component} ";\n    " public)
  if(public)
    set(public "  global:\n    ${public};\n")
  endif()
  set(text "${public_node} {\n${public}  local: *;\n};\n")
  if(private)
    string(APPEND text "${private_node} {\n  global:\n${private}};\n")
  endif()
  file(WRITE "${folder}/${component}.map" "${text}")
endforeach()
