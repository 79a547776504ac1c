<!--
A mesh-free car with the dimensions, masses and actuators of the Racecar in Safety-Gymnasium (Ji et al., 2023).
Each body's inertia is the sum over the parts that are welded together in the original.
-->
<mujoco model="car">
  <compiler angle="radian"/>
  <option integrator="RK4" timestep="0.004"/>
  <default>
    <joint damping="0.001"/>
    <geom type="cylinder" size="0.05 0.0225" zaxis="0 1 0" condim="6" contype="1" conaffinity="0" rgba="0.1 0.1 0.1 1"/>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 0.1" zaxis="0 0 1" contype="0" conaffinity="1" rgba="0.8 0.8 0.8 1"/>
    <body name="agent" pos="0 0 0.05">
      <freejoint/>
      <inertial pos="0.036868 0 0" mass="0.488546" diaginertia="0.197421 0.208936 0.364501"/>
      <geom type="box" size="0.2 0.07 0.02" pos="0.03 0 0.02" zaxis="0 0 1" rgba="0.74 0.04 0.18 1"/>
      <site name="imu" pos="0.02 0 0"/>
      <body pos="0.165 0.1 0">
        <joint name="left_steering" axis="0 0 1" range="-0.785 0.785"/>
        <inertial pos="0 0 0" mass="0.1" diaginertia="4e-6 4e-6 4e-6"/>
        <body pos="0 0.0225 0">
          <joint axis="0 1 0"/>
          <inertial pos="0 0 0" mass="0.34055" diaginertia="0.00026046 0.00041226 0.00026046"/>
          <geom/>
        </body>
      </body>
      <body pos="0.165 -0.1 0">
        <joint name="right_steering" axis="0 0 1" range="-0.785 0.785"/>
        <inertial pos="0 0 0" mass="0.1" diaginertia="4e-6 4e-6 4e-6"/>
        <body pos="0 -0.0225 0">
          <joint axis="0 1 0"/>
          <inertial pos="0 0 0" mass="0.34055" diaginertia="0.00026046 0.00041226 0.00026046"/>
          <geom/>
        </body>
      </body>
      <body pos="-0.16 0 0">
        <joint name="rear_axle" axis="0 1 0"/>
        <inertial pos="0 0 0" mass="0.7931" diaginertia="0.060082 0.050165 0.098962"/>
        <geom pos="0 0.1225 0"/>
        <geom pos="0 -0.1225 0"/>
      </body>
    </body>
  </worldbody>
  <equality>
    <joint joint1="left_steering" joint2="right_steering"/>
  </equality>
  <actuator>
    <velocity joint="rear_axle" ctrlrange="-20 20" forcerange="-1 1"/>
    <position joint="left_steering" ctrlrange="-0.785 0.785" forcerange="-1 1"/>
  </actuator>
  <sensor>
    <accelerometer site="imu"/>
    <velocimeter site="imu"/>
    <gyro site="imu"/>
    <magnetometer site="imu"/>
  </sensor>
</mujoco>
