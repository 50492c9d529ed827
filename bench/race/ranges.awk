# Reads "run mpi KiB slice mpi_us in_place_us own_buffer_us" lines. In each run and size, the fastest
# MPI is set against the steps that took turns with it. Prints the range over the runs.

function size(kib) { return kib < 1024 ? kib " KiB" : kib / 1024 " MiB" }
function widen(key, value) {
  if (!(key in low) || value < low[key]) low[key] = value
  if (!(key in high) || value > high[key]) high[key] = value
}
function range(key, format) {
  return sprintf(format, low[key]) (runs > 1 ? sprintf(" to " format, high[key]) : "")
}

{
  printf "run %d  %-8s %8s: MPI %9.1f us in slices of %-8s in place %9.1f us, own buffer %9.1f us\n",
    $1, $2, size($3), $5, size($4) ",", $6, $7
  if (!($3 in winners)) { sizes[++count] = $3; winners[$3] = "" }
  if (!(($1, $3) in mpi) || $5 < mpi[$1, $3]) {
    name[$1, $3] = $2; mpi[$1, $3] = $5; in_place[$1, $3] = $6; own[$1, $3] = $7
  }
  runs = $1
}

END {
  row = "%-8s  %-14s  %-14s  %-20s  %s\n"
  printf "\nThe fastest MPI's time over gradsync's. Above 1, gradsync is faster.\n"
  printf row, "size", "in place", "own buffer", "MPI, us", "fastest MPI"
  for (i = 1; i <= count; i++) {
    s = sizes[i]
    for (r = 1; r <= runs; r++) {
      widen("in place" s, mpi[r, s] / in_place[r, s])
      widen("own" s, mpi[r, s] / own[r, s])
      widen("mpi" s, mpi[r, s])
      if (!index(winners[s], name[r, s])) winners[s] = winners[s] (winners[s] ? ", " : "") name[r, s]
    }
    printf row, size(s), range("in place" s, "%.2f"), range("own" s, "%.2f"), range("mpi" s, "%.1f"),
      winners[s]
  }
}
