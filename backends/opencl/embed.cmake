# cmake -DNAME=<symbol> -DOUTPUT=<file.c> -DSOURCES=<a.cl;b.cl> -P embed.cmake
# Joins OpenCL sources into one C string. A build log still names each file and its lines.
set(text "")
foreach(source IN LISTS SOURCES)
  file(READ ${source} content)
  get_filename_component(name ${source} NAME)
  string(APPEND text "#line 1 \"${name}\"\n${content}")
endforeach()
string(HEX "${text}" digits)
string(REGEX REPLACE "(..)" "0x\\1," bytes "${digits}")
file(WRITE ${OUTPUT} "const char ${NAME}[] = {${bytes}0};\n")
