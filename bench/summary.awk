# awk -f summary.awk targets.txt FIGURES
# FIGURES has lines of a key, a gradient set (or -) and a value. Prints each key's worst value over
# the sets beside its target, and writes all values as one flat object to the file named by $JSON.

NR == FNR {
  if ($1 !~ /^#/) { keys[++rows] = $1; sense[$1] = $2; target[$1] = $3 }
  next
}

{
  if (!($1 in worst) || (sense[$1] == ">=" ? $3 < worst[$1] : $3 > worst[$1])) worst[$1] = $3
  if ($2 != "-") by_set[$1] = by_set[$1] sprintf("  %s %.2f", $2, $3)
  if ($2 != "-" || !($1 in sense)) {
    details = details sprintf(",\n  \"%s%s\": %.4g", $1, $2 == "-" ? "" : "." $2, $3)
  }
}

END {
  printf "\n%-23s %7s  %-7s %-6s\n", "key", "value", "target", ""
  for (row = 1; row <= rows; row++) {
    key = keys[row]
    measured = key in worst
    goal = target[key] == "" ? "" : sense[key] " " target[key]
    verdict = ""
    if (measured && goal != "") {
      met = sense[key] == ">=" ? worst[key] >= target[key] : worst[key] <= target[key]
      verdict = met ? "met" : "MISSED"
    }
    value = measured ? sprintf("%.2f", worst[key]) : "skipped"
    printf "%-23s %7s  %-7s %-6s%s\n", key, value, goal, verdict, by_set[key]
    value = measured ? sprintf("%.4g", worst[key]) : "null"
    object = object sprintf("%s\n  \"%s\": %s", row == 1 ? "{" : ",", key, value)
  }
  if (ENVIRON["JSON"] != "") print object details "\n}" > ENVIRON["JSON"]
}
