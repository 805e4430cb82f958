-- Runs a list of `Transaction`s. Scripts do not roll back, so checks come before the first write.
local function run_transaction(checks, unlogged, logged, reads)
  for _, check in ipairs(checks) do
    if (redis.call(unpack(check[1])) or '') ~= check[2] then return false end
  end
  redis.set_repl(redis.REPL_REPLICA) -- To Redis replicas only, not the append-only file.
  for _, command in ipairs(unlogged) do redis.call(unpack(command)) end
  redis.set_repl(redis.REPL_ALL)
  for _, command in ipairs(logged) do redis.call(unpack(command)) end
  local replies = {}
  for index, command in ipairs(reads) do replies[index] = redis.call(unpack(command)) end
  return replies
end

local results = {}
for index, transaction in ipairs(cmsgpack.unpack(ARGV[1])) do
  results[index] = run_transaction(unpack(transaction))
end
return results
