# Workers that do the same after their fork, and so create their different code at the same addresses.
#
# Worker N calls `run` in the class `HomeworkN`, and that `shared`, which spends its time on line N + 2 and has a
# long end in common.

require "objspace"
require_relative "oracle"

sources = Array.new(6) do |number|
  "def shared#{"\n" * (number + 1)}probe#{"\n" * (9 - number)}#{"@x = 1\n" * 100}end\n" \
    "class Homework#{number}; def run; shared; end; self; end"
end
# Once this has been sampled, the workers share names from their start.
probe(200)
GC.start
GC.disable
number = 0
while number < 6
  unless fork
    File.write("/proc/self/comm", "job#{number}")
    job = eval(sources[number], TOPLEVEL_BINDING, "jobs", 1)
    $stdout.syswrite("address #{ObjectSpace.dump(job)[/0x\h+/]}\n")
    job.new.run
    exit!
  end
  number += 1
end
Process.waitall
