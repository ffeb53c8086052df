-- For wrk, with the arguments FILE PAUSE FIRST: send the requests that harness.py wrote, and print the result as JSON.
local requests, i = {}, 0

function init(args)
  local file, pause = io.open(args[1], "rb"), tonumber(args[2])
  for size in function() return file:read(9) end do
    requests[#requests + 1] = file:read(tonumber(size))
  end
  i = tonumber(args[3])
  if pause > 0 then
    delay = function() return math.floor(-pause * math.log(1 - math.random()) + 0.5) end
  end
end

function request()
  i = i % #requests + 1
  return requests[i]
end

function done(summary, latency)
  local e = summary.errors
  print(string.format('{"rps":%.1f,"p50":%.2f,"p99":%.2f,"requests":%d,"errors":%d}',
    summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    summary.requests, e.connect + e.read + e.write + e.status + e.timeout))
end
