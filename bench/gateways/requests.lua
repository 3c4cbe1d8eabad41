-- wrk's script. Arguments: a file with a script on each line (see common/script.py), a number for this run, seconds,
-- connections, the fewest bytes in a whole answer, and a text that every answer has.
-- Prints the counts of good and bad answers and the seconds taken, then with one connection each answer's microseconds.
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

local scripts, latencies = {}, {}
local calls, good, bad, finished = 0, 0, 0, 0
local head, run, began, deadline, connections, shortest, expected, sent

local function advance(script)
  if script.turn == #script.turns then script.turn, script.history = 0, "" end
  calls, script.turn = calls + 1, script.turn + 1
  script.history = script.history .. script.turns[script.turn]:gsub("@NUMBER@", run .. "x" .. calls)
end

function init(arguments)
  for line in io.lines(arguments[1]) do
    local turns = {}
    for part in line:gmatch("[^\t]+") do turns[#turns + 1] = part end
    local start, ending = table.remove(turns, 1), table.remove(turns, 1)
    scripts[#scripts + 1] = { start = start, ending = ending, turns = turns, history = "", turn = 0 }
  end
  head = wrk.format("POST"):sub(1, -3) .. "Content-Length: "
  run, connections, shortest, expected = arguments[2], tonumber(arguments[4]), tonumber(arguments[5]), arguments[6]
  -- Conversations begin at different turns, so that a short run sends bodies of the average size.
  for index, script in ipairs(scripts) do
    for _ = 1, index % #script.turns do advance(script) end
  end
  began = now()
  deadline = began + arguments[3]
end

function request()
  local script = scripts[calls % #scripts + 1]
  advance(script)
  local length = #script.start + #script.history + #script.ending
  local text = head .. length .. "\r\n\r\n" .. script.start .. script.history .. script.ending
  sent = now()
  return text
end

function response(status, headers, body)
  if connections == 1 then latencies[#latencies + 1] = (now() - sent) * 1e6 end
  -- A warning means that a guard slowed the call, which would then not be the call that the case describes.
  local whole = status == 200 and #body >= shortest and body:find(expected, 1, true)
  if whole and not headers["x-tidegate-warning"] then good = good + 1 else bad = bad + 1 end
end

-- wrk's own clock would cut calls short, whose cost would then be put down to the others. So each call ends first.
function delay()
  if now() < deadline then return 0 end
  finished = finished + 1
  if finished == connections then
    print("result", good, bad, now() - began, table.concat(latencies, " "))
    os.exit(0)
  end
  return 1e6
end
