"""The Lua scripts of the Redis backend. Each is atomic, and takes time in proportion to its arguments.

During a slot migration, a cluster runs a script either whole or not at all only if every key that it touches is
declared. Some keys are derived inside the scripts: a stream's `:end` key and a user's histories. Callers therefore
pass those too, after the KEYS that each script's comment lists.

The comments are kept outside the Lua source, because the source is sent with every call.
"""

from functools import cache

from rankd.features import counters
from rankd.features.schema import IMPRESSION, MAX_HISTORY, MAX_IMPRESSIONS
from rankd.store.backend import FORMAT
from rankd.store.history import HISTORY_TTL, IMPRESSION_TTL
from rankd.store.redis.layout import encode_type


@cache
def allow_oom(script: str) -> str:
    """Mark a script so that Redis runs it even after it has reached `maxmemory`."""
    return script.replace("#!lua", "#!lua flags=allow-oom", 1)


# Every script that appends to the journal starts with this prelude. The shebang makes a full Redis refuse the whole
# script, so that it never stops halfway. `append` collects lines for a stream, and `flush` writes one entry to each
# stream and trims the stream to its limit in bytes.
_JOURNAL_PRELUDE = """#!lua
local pending, limits = {}, {}
local function append(stream, limit, lines)
  if lines == '' then return end
  pending[stream], limits[stream] = pending[stream] or {}, limit
  table.insert(pending[stream], lines)
end
local function flush(result)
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

# Scripts that add to histories start with this longer prelude. `trim_histories` cuts the histories that grew to their
# maximum length and renews their TTL. It returns the sets of types whose other histories the caller must renew. Those
# belong to the users who had no entry in the last ARGV[1] milliseconds, which is the time since the hour began.
# Impressions are trimmed as they are added, because a sorted set that once had over 128 entries stays much larger.
_HISTORY_PRELUDE = f"""{_JOURNAL_PRELUDE}
local grown, impression = {{}}, '{encode_type(IMPRESSION)}'
local function history(types, type) return (string.gsub(types, ':click:', ':did:' .. type .. ':', 1)) end
local function mark_grown(key, types, type)
  grown[types] = grown[types] or {{}}
  grown[types][type] = key
end
local function add_entry(key, types, type, time, entry)
  local added = redis.call('ZADD', key, 'NX', time, entry) == 1
  if added then mark_grown(key, types, type) end
  if type == impression then redis.call('ZREMRANGEBYRANK', key, '0', '-{MAX_IMPRESSIONS + 1}') end
  return added
end
local function trim_histories()
  local to_renew, recent = {{}}, {HISTORY_TTL} - ARGV[1]
  for types, keys in pairs(grown) do
    local ttl, count = redis.call('PTTL', types), 0
    for type, key in pairs(keys) do
      local shown = type == impression
      redis.call('ZREMRANGEBYRANK', key, '0', shown and '-{MAX_IMPRESSIONS + 1}' or '-{MAX_HISTORY + 1}')
      redis.call('PEXPIRE', key, shown and '{IMPRESSION_TTL}' or '{HISTORY_TTL}')
      redis.call('SADD', types, type)
      if not shown then count = count + 1 end
    end
    if count > 0 then
      redis.call('PEXPIRE', types, '{HISTORY_TTL}')
      local others = redis.call('SCARD', types) - count - redis.call('SISMEMBER', types, impression)
      if ttl >= 0 and ttl < recent and others > 0 then table.insert(to_renew, types) end
    elseif ttl < {IMPRESSION_TTL} then
      redis.call('PEXPIRE', types, '{IMPRESSION_TTL}')
    end
  end
  return to_renew
end
"""

# Applies each compare-and-swap whose old value still holds, together with its journal lines and history entries.
# KEYS: the feed; then each swap's value, stream and set of types.
# ARGV: the time since the hour began; the feed's limit and lines; then each swap's old value, new value, TTL, stream
#   limit, lines and count, followed by that many history entries as (type, time, entry).
#   A count of -1 - n deletes the user's histories, and is followed by their n types. Such a swap fails if the user has
#   a history of any other type, because that history's key would not be declared.
# Returns the index and current value of each swap that failed, and the result of `trim_histories`.
SWAP = f"""{_HISTORY_PRELUDE}
local function has_other_types(types, first, last)
  local others = redis.call('SCARD', types)
  for t = first, last do others = others - redis.call('SISMEMBER', types, ARGV[t]) end
  return others > 0
end
local failed, applied, k, a = {{}}, false, 2, 4
while a <= #ARGV do
  local found, count, types = redis.call('GET', KEYS[k]), tonumber(ARGV[a + 5]), KEYS[k + 2]
  local last = a + 5 + (count < 0 and -1 - count or 3 * count)
  if (found or '') ~= ARGV[a] or count < 0 and has_other_types(types, a + 6, last) then
    table.insert(failed, {{(k - 2) / 3, found}})
  else
    applied = true
    if ARGV[a + 2] == '0' then redis.call('SET', KEYS[k], ARGV[a + 1])
    else redis.call('SET', KEYS[k], ARGV[a + 1], 'PX', ARGV[a + 2]) end
    append(KEYS[k + 1], ARGV[a + 3], ARGV[a + 4])
    if count < 0 then
      for t = a + 6, last do redis.call('UNLINK', history(types, ARGV[t])) end
      redis.call('UNLINK', types)
    else
      for c = a + 6, last, 3 do add_entry(history(types, ARGV[c]), types, ARGV[c], ARGV[c + 1], ARGV[c + 2]) end
    end
  end
  k, a = k + 3, last + 1
end
if applied then append(KEYS[1], ARGV[2], ARGV[3]) end
return flush({{failed, trim_histories()}})
"""

# Removes some of a user's histories, provided that the user's record is still the one that is about to be deleted.
# KEYS: the record, the set of types, and the histories.
# ARGV: the expected record, and the histories' types.
DROP_HISTORIES = """#!lua flags=allow-oom
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return end
redis.call('UNLINK', unpack(KEYS, 3))
redis.call('SREM', KEYS[2], unpack(ARGV, 2))
"""

# Inserts values that are all new, with far fewer commands than SWAP. If any key exists, it does nothing and returns 0.
# KEYS: the feed, the values, and the streams.
# ARGV: the number of values; the feed's limit and lines; the values; then each stream's limit and lines.
INSERT_NEW = f"""{_JOURNAL_PRELUDE}
local count, values = tonumber(ARGV[1]), {{}}
for k = 1, count do values[2 * k - 1], values[2 * k] = KEYS[k + 1], ARGV[k + 3] end
if redis.call('MSETNX', unpack(values)) == 0 then return 0 end
for a = count + 4, #ARGV, 2 do append(KEYS[(a + count) / 2], ARGV[a], ARGV[a + 1]) end
append(KEYS[1], ARGV[2], ARGV[3])
return flush(1)
"""

# Adds the entries that their histories lack, and journals those alone. If a history does not exist yet, all its entries
# are new, and one ZADD for them all is far quicker.
# KEYS: for each history, its key, its user's set of types, and its stream.
# ARGV: the time since the hour began; then for each history its type, the stream's limit, the number of entries, that
#   many (time, entry) pairs, and one string with a journal line for each entry.
# Returns the number of entries that were added, and the result of `trim_histories`.
ADD_HISTORY_ENTRIES = f"""{_HISTORY_PRELUDE}
local added, k, a = 0, 1, 2
while a <= #ARGV do
  local key, last = KEYS[k], a + 2 + 2 * ARGV[a + 2]
  if redis.call('EXISTS', key) == 0 then
    added = added + redis.call('ZADD', key, 'NX', unpack(ARGV, a + 3, last))
    mark_grown(key, KEYS[k + 1], ARGV[a])
    append(KEYS[k + 2], ARGV[a + 1], ARGV[last + 1])
  else
    local lines = string.gmatch(ARGV[last + 1], '[^\\n]*\\n?')
    for c = a + 3, last, 2 do
      local line = lines() or ''
      if add_entry(key, KEYS[k + 1], ARGV[a], ARGV[c], ARGV[c + 1]) then
        added = added + 1
        append(KEYS[k + 2], ARGV[a + 1], line)
      end
    end
  end
  k, a = k + 3, last + 2
end
return flush({{added, trim_histories()}})
"""

# Swaps the counting state, and only if that succeeds sets the counters and appends to the feed. Returns 1 or 0.
# KEYS: the state, the feed, and the counters.
# ARGV: the old and the new state, the feed's limit and lines, and the values of all counters in one string.
COMMIT_COUNTS = allow_oom(f"""{_JOURNAL_PRELUDE}
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
local size = {counters.EMPTY.nbytes}
for k = 1, #ARGV[5] / size do
  redis.call('SET', KEYS[k + 2], string.sub(ARGV[5], (k - 1) * size + 1, k * size), 'PX', '{counters.TTL}')
end
append(KEYS[2], ARGV[3], ARGV[4])
return flush(1)
""")

# KEYS: the stream.
# ARGV: its limit, and the lines to append.
APPEND = f"{_JOURNAL_PRELUDE} append(KEYS[1], ARGV[1], ARGV[2]) return flush(1)"

# Gives a new or emptied store its epoch, unless another client has just done so.
# KEYS: the meta key.
# ARGV: the epoch.
BEGIN_EPOCH = f"""#!lua flags=allow-oom
if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('HSET', KEYS[1], 'epoch', ARGV[1], 'format', {FORMAT}) end
"""

# Reads about the given number of bytes from each stream, and at least one entry if there is any.
# KEYS: the streams; and the meta key as the very last key, if it is to be read.
# ARGV: 1 if the meta key is to be read, else 0; the number of bytes; then each stream's offset.
# Returns the format and the epoch, and then for each stream the offset reached, the lines, and the stream's end.
READ_STREAMS = """#!lua flags=no-writes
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

# Removes a stream's entries up to an offset. A stream that ends before that offset is left alone: it has just been
# emptied, so what it holds is new.
# KEYS: the stream.
# ARGV: the offset.
TRIM = """#!lua flags=allow-oom
if tonumber(redis.call('GET', KEYS[1] .. ':end') or 0) >= tonumber(ARGV[1]) then
  redis.call('XTRIM', KEYS[1], 'MINID', string.format('%d', ARGV[1] + 1))
end
"""

# The health check. It writes nothing, but Redis refuses it whenever it would refuse a write.
# KEYS: any key.
PROBE = """#!lua
for _, call in ipairs({{'SET', 1}, {'MSETNX', 1}, {'INCRBY', 1}, {'SADD', 1}, {'ZADD', 1, 1}, {'XADD', '*', 1, 1}}) do
  if not redis.acl_check_cmd(call[1], KEYS[1], unpack(call, 2)) then
    return redis.error_reply('NOPERM The user may not run ' .. call[1] .. '.')
  end
end
"""
