# Enters and leaves the eval loop as often as it can, in each way that there is.

def weigh(number)
  number
end

def from_c
  (1..2000).each { |number| weigh(number) }
end

def thrown
  200.times { catch(:done) { [1].each { throw :done } } }
end

def raised
  100.times do
    Integer("x")
  rescue ArgumentError
    weigh(0)
  end
end

def in_fiber
  numbers = (1..200).each
  loop { weigh(numbers.next) }
end

def serve(seconds)
  while Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID) < seconds
    from_c
    thrown
    raised
    in_fiber
  end
end

serve(ARGV[0].to_f)
