# Finds MLIR 22 (name another with -DMLIR_DIR=...) and makes its libraries link LLVM statically.
find_package(MLIR 22.1 REQUIRED CONFIG HINTS /usr/lib/llvm-22/lib/cmake/mlir)
find_program(TREADLE_MLIR_TBLGEN mlir-tblgen REQUIRED HINTS ${LLVM_TOOLS_BINARY_DIR})

llvm_map_components_to_libnames(TREADLE_LLVM_LIBRARIES
  NVPTXCodeGen NVPTXDesc NVPTXInfo Passes FrontendOpenMP IRReader Linker)

# Debian's MLIR targets name the shared libLLVM, which would clash with a second LLVM in the process.
get_directory_property(libraries IMPORTED_TARGETS)
list(FILTER libraries INCLUDE REGEX "^MLIR")
foreach(library IN LISTS libraries)
  get_target_property(links ${library} INTERFACE_LINK_LIBRARIES)
  if("LLVM" IN_LIST links)
    list(REMOVE_ITEM links LLVM)
    set_target_properties(${library} PROPERTIES
      INTERFACE_LINK_LIBRARIES "${links};${TREADLE_LLVM_LIBRARIES}")
  endif()
endforeach()

# So that an installed library, or a wheel, needs nothing that a minimal system lacks.
if(TARGET zstd::libzstd_static)
  get_target_property(links LLVMSupport INTERFACE_LINK_LIBRARIES)
  list(TRANSFORM links REPLACE libzstd_shared libzstd_static)
  set_target_properties(LLVMSupport PROPERTIES INTERFACE_LINK_LIBRARIES "${links}")
endif()

# Generates <name>.<suffix>.inc beside the build's copy of `file`, for each "suffix=generator" pair.
function(treadle_tablegen file)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "DIALECT" "OUTPUTS")
  cmake_path(GET file PARENT_PATH folder)
  cmake_path(GET file STEM stem)
  file(GLOB siblings ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/*.td)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
  list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  if(arg_DIALECT)
    set(only -dialect=${arg_DIALECT} -attrdefs-dialect=${arg_DIALECT}
             -typedefs-dialect=${arg_DIALECT})
  endif()
  foreach(pair IN LISTS arg_OUTPUTS)
    string(REGEX MATCH "^([^=]+)=(.+)$" _ ${pair})
    set(output ${CMAKE_CURRENT_BINARY_DIR}/${folder}/${stem}${CMAKE_MATCH_1}.inc)
    add_custom_command(OUTPUT ${output}
      COMMAND ${TREADLE_MLIR_TBLGEN} -gen-${CMAKE_MATCH_2} ${only} --write-if-changed ${includes}
              -I${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/${file} -o ${output}
      DEPENDS ${siblings})
    list(APPEND outputs ${output})
  endforeach()
  add_custom_target(treadle_generate_${stem} DEPENDS ${outputs})
  add_dependencies(treadle_generated treadle_generate_${stem})
endfunction()
add_custom_target(treadle_generated)
