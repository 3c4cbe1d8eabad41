-- Applies one report to its row. This does the same as `Row::renew` in the policy crate, which explains the steps.
--
-- KEYS: the row (a hash), and its parts by expiry and by rank. For a listed row, also its index by version and by expiry.
-- ARGV: the report, the epoch for a new row, the row's key, the prefix of the shard's keys, the most rows in the index,
-- the new value or '', and the new events.
local row, expiries, ranks, by_version, by_expiry = unpack(KEYS)
local report, key, prefix, new_value = cmsgpack.unpack(ARGV[1]), ARGV[3], ARGV[4], ARGV[6]
local EPSILON, MAX_EVENTS, FIRST_EVENT = 1e-9, 16, 7
local time = redis.call('TIME')
local view = {now = time[1] + time[2] / 1e6}

local stored = redis.call('HGET', row, 'head')
local head = stored and cmsgpack.unpack(stored)
  or {epoch = 0, version = 0, totals = {}, gauges = {}, stamp = {0, 0}, event_count = 0}
if report.epoch ~= 0 and report.epoch ~= head.epoch then
  view.epoch = head.epoch
  return {cmsgpack.pack(view), ''}
elseif report.version > head.version then
  redis.call('DEL', row, expiries, ranks)
  view.epoch = 0
  return {cmsgpack.pack(view), ''}
end

local function add(sums, counts, factor)
  for name, amount in pairs(counts or {}) do sums[name] = (sums[name] or 0) + factor * amount end
end

local function replace(sums, old, new)
  local change = {}
  add(change, new, 1)
  add(change, old, -1)
  for name, amount in pairs(change) do
    if math.abs(amount) >= EPSILON then
      local sum = (sums[name] or 0) + amount
      sums[name] = math.abs(sum) >= EPSILON and sum or nil
    end
  end
end

local function is_greater(a, b)
  return a[1] > b[1] or (a[1] == b[1] and a[2] > b[2])
end

local function read_part(id)
  local part = redis.call('HGET', row, 'part:' .. id)
  return part and cmsgpack.unpack(part) or {sequence = 0, keep = 0}
end

local function write_part(part, old_rank)
  redis.call('HSET', row, 'part:' .. part.id, cmsgpack.pack(part))
  redis.call('ZADD', expiries, part.expires, part.id)
  if part.rank then
    redis.call('ZADD', ranks, part.rank, part.id)
  elseif old_rank then
    redis.call('ZREM', ranks, part.id)
  end
end

local has_changed = false
local function begin_writing()
  -- A full server refuses a script's first write only if that needs memory. So counters are kept even then.
  if not has_changed then redis.call('HDEL', row, '') end
  has_changed = true
end

if report.parts or new_value ~= '' or #ARGV >= FIRST_EVENT then
  begin_writing()
  head.version = head.version + 1
  if not stored then
    redis.call('DEL', expiries, ranks)
    head.epoch = tonumber(ARGV[2])
  end
end

for _, part in ipairs(report.parts or {}) do
  local old = read_part(part.id)
  if part.sequence > old.sequence then
    replace(head.totals, old.totals, part.totals)
    replace(head.gauges, old.gauges, part.gauges)
    write_part(part, old.rank)
  end
end

for _, id in ipairs(head.epoch ~= 0 and redis.call('ZRANGEBYSCORE', expiries, '-inf', report.now) or {}) do
  begin_writing()
  local part = read_part(id)
  if part.keep > 0 then
    replace(head.gauges, part.gauges, part.if_lost)
    local old_rank = part.rank
    part.gauges, part.if_lost, part.rank, part.expires, part.keep = part.if_lost, nil, nil, report.now + part.keep, 0
    write_part(part, old_rank)
  else
    redis.call('HDEL', row, 'part:' .. id)
    redis.call('ZREM', expiries, id)
  end
end

local reply = {'', ''}
if new_value ~= '' and is_greater(report.stamp, head.stamp) then
  head.stamp = report.stamp
  redis.call('HSET', row, 'value', new_value)
elseif is_greater(head.stamp, report.after) then
  reply[2] = redis.call('HGET', row, 'value')
end

if head.event_count - report.seen <= MAX_EVENTS or report.seen == 0 then
  for number = math.max(report.seen, head.event_count - MAX_EVENTS), head.event_count - 1 do
    local slot = number % MAX_EVENTS
    local event = redis.call('HMGET', row, 'author:' .. slot, 'event:' .. slot)
    if event[1] ~= report.author then reply[#reply + 1] = event[2] end
  end
end
for index = FIRST_EVENT, #ARGV do
  local slot = head.event_count % MAX_EVENTS
  redis.call('HSET', row, 'author:' .. slot, report.author, 'event:' .. slot, ARGV[index])
  head.event_count = head.event_count + 1
end

if has_changed then
  redis.call('HSET', row, 'head', cmsgpack.pack(head))
  if by_version then
    -- A listed row has no lifetime of its own, so that a `volatile` eviction policy leaves it alone.
    local latest = tonumber(redis.call('ZRANGE', by_version, -1, -1, 'WITHSCORES')[2] or 0)
    local is_new = redis.call('ZADD', by_version, math.max(latest + 1, time[1] * 1e6 + time[2]), key) == 1
    redis.call('ZADD', by_expiry, report.now + report.keep, key)
    local stale = redis.call('ZRANGEBYSCORE', by_expiry, '-inf', report.now, 'LIMIT', 0, 8)
    if is_new and #stale == 0 and redis.call('ZCARD', by_version) > tonumber(ARGV[5]) then
      stale = redis.call('ZRANGE', by_version, 0, 0)
    end
    for _, old in ipairs(stale) do
      redis.call('DEL', prefix .. 'row:' .. old, prefix .. 'parts:' .. old, prefix .. 'ranks:' .. old)
      redis.call('ZREM', by_version, old)
      redis.call('ZREM', by_expiry, old)
    end
  else
    for _, name in ipairs(KEYS) do redis.call('PEXPIRE', name, math.ceil(report.keep * 1000)) end
  end
end

-- An empty table would be packed as a list, so it is left out.
view.epoch, view.stamp, view.event_count = head.epoch, head.stamp, head.event_count > 0 and head.event_count or nil
view.totals, view.gauges = next(head.totals) and head.totals, next(head.gauges) and head.gauges
view.version = head.version
view.position = redis.call('ZRANK', ranks, report.author) or nil
reply[1] = cmsgpack.pack(view)
return reply
