if(NOT TARGET gradsync::mpi)
  gradsync_skip(mpi "needs ${gradsync_mpi_MISSING}")
  return()
endif()

gradsync_test(process_tests OWN_MAIN NO_REGISTER LIBRARIES gradsync::mpi SOURCES
  backend/processes/main.cpp backend/processes/collectives_test.cpp)
