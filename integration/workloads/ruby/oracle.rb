# Burns CPU under a stack that it prints first, as Ruby itself sees it.

def report
  fields = caller_locations.map { |place| "#{place.label}\t#{place.path}\t#{place.lineno}" }
  $stdout.syswrite("stack\t#{fields.reverse.join("\t")}\n")
end

def count
  turn = 0
  turn += 1 while turn < 20_000
end

def thread_time
  Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID)
end

def spin(_, milliseconds, work)
  deadline = thread_time + milliseconds / 1000.0
  (work ? work.call : count) while thread_time < deadline
end

def probe(milliseconds = ENV.fetch("PROBE_MILLISECONDS", 120).to_i, &work)
  spin(report, milliseconds, work)
  0
end
