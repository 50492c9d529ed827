from ranks import on_ranks
from released import program


@on_ranks(2)
def test_a_program_written_against_the_first_release_runs(_r):
    program.main()
