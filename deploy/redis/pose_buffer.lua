-- Returns a track's pose buffer from its camera's session, oldest first, as one JSON object a pose.
--
--   redis-cli --eval pose_buffer.lua 'mocodad:1:{SHARD}:session:CAMERA' , TRACK_ID
local JOINT_COUNT, JOINT_BYTES = 17, 12

local function decode_pose(poses, position)
  local keypoints = {}
  for joint = 1, JOINT_COUNT do
    local offset = ((position - 1) * JOINT_COUNT + joint - 1) * JOINT_BYTES
    local x, y, confidence = struct.unpack('<fff', poses, offset + 1)
    keypoints[joint] = { x, y, confidence }
  end
  return keypoints
end

local indices = {}
for _, name in ipairs(redis.call('HKEYS', KEYS[1])) do
  indices[#indices + 1] = tonumber(name:match('^frame:(%d+)$') or '')
end
table.sort(indices)

local buffer = {}
for _, index in ipairs(indices) do
  local record = redis.call('HGET', KEYS[1], string.format('frame:%d', index))
  local frame, time, track_ids, poses = unpack(cmsgpack.unpack(record))
  for position, track_id in ipairs(track_ids) do
    if track_id == ARGV[1] then
      local keypoints = decode_pose(poses, position)
      buffer[#buffer + 1] = cjson.encode({ frame = frame, time = time, keypoints = keypoints })
    end
  end
end
return buffer
