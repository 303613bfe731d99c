<?xml version="1.0" encoding="UTF-8"?>
<configuration>
  <property name="yarn.scheduler.capacity.root.queues" value="default,nightly"/>

  <!-- Either queue may borrow the whole node. -->
  <property name="yarn.scheduler.capacity.root.default.capacity" value="50"/>
  <property name="yarn.scheduler.capacity.root.default.user-limit-factor" value="2"/>
  <property name="yarn.scheduler.capacity.root.nightly.capacity" value="50"/>
  <property name="yarn.scheduler.capacity.root.nightly.user-limit-factor" value="2"/>

  <!-- Four application masters a queue, which leaves room for their tasks. -->
  <property name="yarn.scheduler.capacity.maximum-am-resource-percent" value="0.25"/>
  <property name="yarn.scheduler.capacity.node-locality-delay" value="-1"/>
  <property name="yarn.scheduler.capacity.per-node-heartbeat.maximum-offswitch-assignments" value="8"/>
</configuration>
