"""The Lua scripts of the store on Redis. Each takes time in proportion to its arguments.

A cluster runs a script whole only if every key that it touches is declared. So the keys that a script derives from
others, a stream's `:end` and a user's histories, follow the KEYS that its comment names.
"""

from functools import cache

from rankd.features import counters
from rankd.features.schema import MAX_HISTORY
from rankd.store.backend import FORMAT
from rankd.store.history import HISTORY_LIFE


@cache
def even_if_full(script: str) -> str:
    """The same script, which a Redis that has reached `maxmemory` runs too."""
    return script.replace("#!lua", "#!lua flags=allow-oom", 1)


# What every writing script starts with. The shebang makes a full Redis refuse it whole, never halfway.
_WRITING = """#!lua
local pending, limits = {}, {}
local function note(stream, limit, lines)
  if lines == '' then return end
  pending[stream], limits[stream] = pending[stream] or {}, limit
  table.insert(pending[stream], lines)
end
local function finish(result)
  for stream, parts in pairs(pending) do
    local lines = table.concat(parts)
    local last = redis.call('INCRBY', stream .. ':end', #lines)
    if last == #lines then redis.call('DEL', stream) end
    local oldest = string.format('%d', math.max(0, last - limits[stream]))
    redis.call('XADD', stream, 'MINID', oldest, string.format('%d-0', last), 'lines', lines)
  end
  return result
end
"""

# `settle` trims the histories that grew and renews their TTL. It returns the sets of types whose other histories the
# caller must renew: those of users with no entry in the last ARGV[1] milliseconds.
_HISTORIES = f"""{_WRITING}
local grown = {{}}
local function history(types, type) return (string.gsub(types, ':click:', ':did:' .. type .. ':', 1)) end
local function grew(key, types, type)
  grown[types] = grown[types] or {{}}
  grown[types][type] = key
end
local function click(key, types, type, time, entry)
  local added = redis.call('ZADD', key, 'NX', time, entry) == 1
  if added then grew(key, types, type) end
  return added
end
local function settle()
  local due, recent = {{}}, {HISTORY_LIFE} - ARGV[1]
  for types, keys in pairs(grown) do
    local left, count = redis.call('PTTL', types), 0
    for type, key in pairs(keys) do
      redis.call('ZREMRANGEBYRANK', key, 0, -{MAX_HISTORY + 1})
      redis.call('PEXPIRE', key, '{HISTORY_LIFE}')
      redis.call('SADD', types, type)
      count = count + 1
    end
    redis.call('PEXPIRE', types, '{HISTORY_LIFE}')
    if left >= 0 and left < recent and redis.call('SCARD', types) > count then table.insert(due, types) end
  end
  return due
end
"""

# KEYS: the feed, then each swap's value, stream and set of types.
# ARGV: see `settle`; the feed's limit and lines; then each swap's old, new, life, limit, lines and count, and that many
# clicks. A count of -1 - n forgets the user, and n types follow. That swap is lost if the user has any other type.
SWAP = f"""{_HISTORIES}
local function has_other_types(types, first, last)
  local others = redis.call('SCARD', types)
  for t = first, last do others = others - redis.call('SISMEMBER', types, ARGV[t]) end
  return others > 0
end
local lost, won, k, a = {{}}, false, 2, 4
while a <= #ARGV do
  local found, count, types = redis.call('GET', KEYS[k]), tonumber(ARGV[a + 5]), KEYS[k + 2]
  local last = a + 5 + (count < 0 and -1 - count or 3 * count)
  if (found or '') ~= ARGV[a] or count < 0 and has_other_types(types, a + 6, last) then
    table.insert(lost, {{(k - 2) / 3, found}})
  else
    won = true
    if ARGV[a + 2] == '0' then redis.call('SET', KEYS[k], ARGV[a + 1])
    else redis.call('SET', KEYS[k], ARGV[a + 1], 'PX', ARGV[a + 2]) end
    note(KEYS[k + 1], ARGV[a + 3], ARGV[a + 4])
    if count < 0 then
      for t = a + 6, last do redis.call('UNLINK', history(types, ARGV[t])) end
      redis.call('UNLINK', types)
    else
      for c = a + 6, last, 3 do click(history(types, ARGV[c]), types, ARGV[c], ARGV[c + 1], ARGV[c + 2]) end
    end
  end
  k, a = k + 3, last + 1
end
if won then note(KEYS[1], ARGV[2], ARGV[3]) end
return finish({{lost, settle()}})
"""

# Removes some of a user's histories, if the user's record is still the one that is about to be deleted.
# KEYS: the record, the set of types, the histories. ARGV: the record, the types.
DROP_HISTORIES = """#!lua flags=allow-oom
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return end
redis.call('UNLINK', unpack(KEYS, 3))
redis.call('SREM', KEYS[2], unpack(ARGV, 2))
"""

# Records that are all new, in far fewer commands; or else nothing.
# KEYS: the feed, the values, the streams.
# ARGV: the number of values, the feed's limit and lines, the values, each stream's limit and lines.
CREATE = f"""{_WRITING}
local count, values = tonumber(ARGV[1]), {{}}
for k = 1, count do values[2 * k - 1], values[2 * k] = KEYS[k + 1], ARGV[k + 3] end
if redis.call('MSETNX', unpack(values)) == 0 then return 0 end
for a = count + 4, #ARGV, 2 do note(KEYS[(a + count) / 2], ARGV[a], ARGV[a + 1]) end
note(KEYS[1], ARGV[2], ARGV[3])
return finish(1)
"""

# KEYS: each run's history, set of types and stream.
# ARGV: see `settle`; then each run's type, limit and length, its times and entries, and its lines.
ADD_CLICKS = f"""{_HISTORIES}
local added, k, a = 0, 1, 2
while a <= #ARGV do
  local key, last = KEYS[k], a + 2 + 2 * ARGV[a + 2]
  if redis.call('EXISTS', key) == 0 then  -- all are new, and one command is far quicker
    added = added + redis.call('ZADD', key, 'NX', unpack(ARGV, a + 3, last))
    grew(key, KEYS[k + 1], ARGV[a])
    note(KEYS[k + 2], ARGV[a + 1], ARGV[last + 1])
  else
    local lines = string.gmatch(ARGV[last + 1], '[^\\n]*\\n?')
    for c = a + 3, last, 2 do
      local line = lines() or ''
      if click(key, KEYS[k + 1], ARGV[a], ARGV[c], ARGV[c + 1]) then
        added = added + 1
        note(KEYS[k + 2], ARGV[a + 1], line)
      end
    end
  end
  k, a = k + 3, last + 2
end
return finish({{added, settle()}})
"""

# KEYS: the state, the feed, the counters.
# ARGV: the state's old and new, the feed's limit and lines, all the counts.
COMMIT_COUNTS = even_if_full(f"""{_WRITING}
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
local size = {counters.EMPTY.nbytes}
for k = 1, #ARGV[5] / size do
  redis.call('SET', KEYS[k + 2], string.sub(ARGV[5], (k - 1) * size + 1, k * size), 'PX', '{counters.LIFE}')
end
note(KEYS[2], ARGV[3], ARGV[4])
return finish(1)
""")

APPEND = f"{_WRITING} note(KEYS[1], ARGV[1], ARGV[2]) return finish(1)"

# KEYS: meta. ARGV: the epoch of a store that has none.
BEGIN_EPOCH = f"""#!lua flags=allow-oom
if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('HSET', KEYS[1], 'epoch', ARGV[1], 'format', {FORMAT}) end
"""

# KEYS: the streams, and meta as the very last key if ARGV[1] is 1. ARGV: that flag, the size, then the offsets.
CHUNKS = """#!lua flags=no-writes
local reply = ARGV[1] == '1' and redis.call('HMGET', KEYS[#KEYS], 'format', 'epoch') or {'', ''}
for k = 1, #ARGV - 2 do
  local last, from, parts = tonumber(redis.call('GET', KEYS[k] .. ':end') or 0), ARGV[k + 2] + 1, {}
  local reached = last
  if from <= last and ARGV[2] ~= '0' then
    local entries = redis.call('XRANGE', KEYS[k], string.format('%d', from), string.format('%d', from + ARGV[2]))
    if #entries == 0 then entries = redis.call('XRANGE', KEYS[k], string.format('%d', from), '+', 'COUNT', 1) end
    for e, entry in ipairs(entries) do parts[e], reached = entry[2][2], tonumber(string.sub(entry[1], 1, -3)) end
  end
  table.insert(reply, {reached, table.concat(parts), last})
end
return reply
"""

# KEYS: the stream. ARGV: the place. A stream that is shorter has just been emptied, and what it holds is new.
TRIM = """#!lua flags=allow-oom
if tonumber(redis.call('GET', KEYS[1] .. ':end') or 0) >= tonumber(ARGV[1]) then
  redis.call('XTRIM', KEYS[1], 'MINID', string.format('%d', ARGV[1] + 1))
end
"""

# Redis refuses this script whenever it would refuse a write, though the script writes nothing. KEYS: any key.
PROBE = """#!lua
for _, call in ipairs({{'SET', 1}, {'MSETNX', 1}, {'INCRBY', 1}, {'SADD', 1}, {'ZADD', 1, 1}, {'XADD', '*', 1, 1}}) do
  if not redis.acl_check_cmd(call[1], KEYS[1], unpack(call, 2)) then
    return redis.error_reply('NOPERM The user may not run ' .. call[1] .. '.')
  end
end
"""
