# Code that is freed at once, so that the next takes its addresses. Name, file and line go together.

deadline = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) + 2
number = 0
while Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) < deadline
  number += 1
  name = format("job_%06d", number)
  eval("def #{name}\n#{"\n" * (number % 7)}turn = 0; turn += 1 while turn < 200_000; end", nil, "<#{name}>", number % 3 + 1)
  # A minor collection frees a young method. One that has grown old lasts until a major one.
  3.times { GC.start(full_mark: false) } if number.odd?
  send(name)
  Object.send(:remove_method, name)
  GC.start(full_mark: number.odd?)
end
