-- wrk's script. Arguments: a file with a body on each line, seconds, connections, and the fewest bytes in a whole answer.
-- Prints how many answers were good and how many bad, then with one connection each answer's microseconds.
local ffi = require("ffi")
ffi.cdef([[
  typedef struct { long seconds, nanoseconds; } moment;
  int clock_gettime(int clock, moment *out);
]])
local MONOTONIC, moment = 1, ffi.new("moment")

local function now()
  ffi.C.clock_gettime(MONOTONIC, moment)
  return tonumber(moment.seconds) + tonumber(moment.nanoseconds) / 1e9
end

local requests, latencies = {}, {}
local turn, good, bad, finished = 0, 0, 0, 0
local deadline, connections, shortest, sent

function init(arguments)
  for body in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, nil, body)
  end
  deadline, connections, shortest = now() + arguments[2], tonumber(arguments[3]), tonumber(arguments[4])
end

function request()
  turn, sent = turn % #requests + 1, now()
  return requests[turn]
end

function response(status, _, body)
  if connections == 1 then latencies[#latencies + 1] = (now() - sent) * 1e6 end
  if status == 200 and #body >= shortest then good = good + 1 else bad = bad + 1 end
end

-- wrk's own clock would cut calls short, whose cost would then be put down to the others. So each call ends first.
function delay()
  if now() < deadline then return 0 end
  finished = finished + 1
  if finished == connections then
    print("result", good, bad, table.concat(latencies, " "))
    os.exit(0)
  end
  return 1e6
end
